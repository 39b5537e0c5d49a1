"""Other frameworks' weights and optimizer state. None of the frameworks is imported."""
