"""Call statistics, the call log and trace export."""
