"""The provider for real devices, over libibverbs and librdmacm. Importing it loads nothing."""
