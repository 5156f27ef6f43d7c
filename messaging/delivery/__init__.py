"""The deliveries of a subscription: ordering, leases, retries and expiry."""
