"""The learner: one trainer for each behaviour, the curriculum and self-play.

Everything here runs on the coordinator thread, and so needs no locks. There are three exceptions:
other threads call `Learner` and `Connection`, and each `Updater` has a thread of its own.
`docs/internals/architecture.md` lists all threads.
"""
