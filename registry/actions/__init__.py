"""Every write to the registry. Each action adds its journal entry in the transaction that makes the change."""
