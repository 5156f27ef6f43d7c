"""The parts of `routing.dispatcher`: what the relay injects into the state machine, and the errors that it returns."""
