//! The deltafan load tester.
