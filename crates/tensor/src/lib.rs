//! Element types, storage and strided views.
