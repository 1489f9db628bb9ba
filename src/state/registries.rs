//! The registries that the user's tools have reported.
