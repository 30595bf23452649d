"""Private: pictures and tables for people."""
