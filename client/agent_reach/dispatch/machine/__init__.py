"""`CallStateMachine` and its parts.

- state_machine: events in, actions out. It decides when to fail over, retry, hedge or end the call.
- routes: the order of channels and fallback pools.
- selector and filters: the endpoint for the next attempt on one route.
- accounting: what an attempt does to the breaker, outlier detection, in-flight counts and permits.
- failures: the final error.
"""
