"""The SQL adapter. `base`, `postgres` and `sqlite` import SQLAlchemy, so they load on first use."""
