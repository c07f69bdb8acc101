"""Connected workers, the experience queue, back-pressure and the step ledger."""
