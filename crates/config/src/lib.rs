//! HTCondor's config language and defaults.
