"""Pure array operators with fixed output shapes. They do not depend on networks or datasets."""
