"""The deployment's stored data: migrations, PostgreSQL settings, backup and restore, and the move to PostgreSQL."""
