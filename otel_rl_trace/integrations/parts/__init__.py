"""What several frameworks' integrations are built from."""
