"""The dispatcher of in-process calls. It runs `CallStateMachine` on the route snapshots that heartbeats deliver.

- endpoint: a handler in this process, with its snapshot and its load report.
- pools: the local endpoints of each capability, and which of them a call may use.
- dispatcher: the process-wide index of pools, and the collaborators of the state machine.
- call: one call, from validation to its load report and its error.
"""
