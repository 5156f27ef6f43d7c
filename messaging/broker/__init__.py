"""A relay's message broker: group commit of commands, long polls, and notifications between relays."""
