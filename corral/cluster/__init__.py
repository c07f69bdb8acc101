"""Jobs on a Ray cluster, through its Jobs API alone: no SSH and no shared disk."""
