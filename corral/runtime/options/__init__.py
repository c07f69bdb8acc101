"""The options of a run, each declared once in `table.py`.

`declaration.py` and `table.py` import nothing slow, since `--help` needs them.
"""
