"""The drivers of `CallStateMachine`. They perform its actions, supply the time, and decide nothing."""
