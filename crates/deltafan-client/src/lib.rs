//! The deltafan edge and publisher library.
