use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::{Arguments, Declaration, Declare, Error, Result};

/// The operators that nets can use, by name.
#[derive(Default)]
pub struct Registry {
    declarations: RwLock<HashMap<String, Arc<Declaration>>>,
}

impl Registry {
    /// Declares the operator that is named as its arguments' struct.
    pub fn declare<A: Arguments>(&self, doc: &'static str) -> Declare<'_, A> {
        self.declare_as(A::NAME, doc)
    }

    /// Declares an operator under any name. `A` is `()` if it has no arguments. A later declaration replaces this one.
    pub fn declare_as<A: Arguments>(&self, name: impl Into<String>, doc: &'static str) -> Declare<'_, A> {
        Declare::new(self, name.into(), doc)
    }

    pub(crate) fn insert(&self, declaration: Declaration) {
        self.declarations.write().insert(declaration.name.clone(), Arc::new(declaration));
    }

    /// The declaration of that name, if there is one.
    pub fn find(&self, name: &str) -> Option<Arc<Declaration>> {
        self.declarations.read().get(name).cloned()
    }

    /// The declaration of that name, or an error that suggests the nearest.
    pub fn get(&self, name: &str) -> Result<Arc<Declaration>> {
        self.find(name)
            .ok_or_else(|| Error::unsupported(format!("there is no operator {name:?}")).suggest(name, self.names()))
    }

    /// Every name, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.declarations.read().keys().cloned().collect();
        names.sort();
        names
    }
}
