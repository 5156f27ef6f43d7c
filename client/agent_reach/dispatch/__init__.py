"""All routing decisions, shared by the relay, in-process calls and the simulation.

This package does no I/O and reads no clock. The current time and a random number generator are passed in.
`machine/` combines the policies in these modules into `CallStateMachine`, and `agent_reach.drivers` runs it.
"""
