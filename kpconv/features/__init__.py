"""The input features of a network: one table, the fields that they read, and the terrain."""
