"""The search for the quickest plan that fits."""
