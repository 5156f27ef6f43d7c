"""Verification and rotation of REACH_SECRET_KEY."""
