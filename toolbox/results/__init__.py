"""What a tool returns: validation against its `output_schema`, and its `output_filter`."""
