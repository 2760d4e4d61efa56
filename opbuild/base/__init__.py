"""Holds what every other part needs: settings, failures and their advice, processes and files, and targets."""
