"""What is done to a product and its neighbours before it is planned, so that it suits tensor cores and TMA."""
