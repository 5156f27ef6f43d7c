"""The registry's API views, and `ApiView`, the base class of every app's views."""
