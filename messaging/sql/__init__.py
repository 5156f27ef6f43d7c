"""Raw SQL for publishing and delivering messages, with one module per table.

SQLite and PostgreSQL run the same statements, except for locking and the binding of lists.
"""
