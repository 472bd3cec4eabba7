//! Chaos drills and the throwaway node of `demo`.
