"""Measurement log and likelihood evaluation, shared by the filters."""
