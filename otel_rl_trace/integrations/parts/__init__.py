"""What the integrations of OpenRLHF, SkyRL and AReaL are built from."""
