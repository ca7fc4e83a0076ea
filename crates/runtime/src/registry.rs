//! The operators that exist, by name.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::RwLock;

use crate::saved::Restorer;
use crate::{Arguments, Declaration, Declare, Error, GradientPorts, OperatorDef, Result};

/// The operators that nets can use, by name.
#[derive(Default)]
pub struct Registry {
    declarations: RwLock<HashMap<String, Arc<Declaration>>>,
    /// The name of the forward operator of each gradient operator whose ports are declared.
    forward_names: RwLock<HashMap<String, String>>,
    restorers: RwLock<HashMap<String, Restorer>>,
    /// For each operator of Caffe2 that is left out, what to use instead.
    left_out: RwLock<BTreeMap<&'static str, &'static str>>,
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
        if declaration.gradient_ports.is_some() {
            self.forward_names.write().insert(format!("{}Gradient", declaration.name), declaration.name.clone());
        }
        self.declarations.write().insert(declaration.name.clone(), Arc::new(declaration));
    }

    /// The declaration that names this operator as its gradient.
    pub(crate) fn forward_declaration(&self, gradient: &str) -> Option<Arc<Declaration>> {
        let name = self.forward_names.read().get(gradient)?.clone();
        self.find(&name)
    }

    /// That declaration, and the part that each blob of the gradient operator has in the forward operator.
    pub(crate) fn forward_of(&self, gradient: &OperatorDef) -> Option<(Arc<Declaration>, GradientPorts)> {
        let forward = self.forward_declaration(gradient.kind())?;
        let ports = forward.gradient_ports.as_ref()?(gradient)?;
        let fits = (ports.inputs.len(), ports.outputs.len()) == (gradient.input.len(), gradient.output.len());
        fits.then_some((forward, ports))
    }

    /// Registers the function that restores saved blobs of one `type`.
    pub fn restore_with(&self, kind: impl Into<String>, restorer: Restorer) {
        self.restorers.write().insert(kind.into(), restorer);
    }

    pub(crate) fn restorer(&self, kind: &str) -> Option<Restorer> {
        self.restorers.read().get(kind).copied()
    }

    /// Lists operators of Caffe2 that are left out, with the advice that their error gives.
    pub fn leave_out(&self, names: &[&'static str], advice: &'static str) {
        self.left_out.write().extend(names.iter().map(|&name| (name, advice)));
    }

    /// The operators that are left out, sorted, each with its advice.
    pub fn left_out(&self) -> Vec<(&'static str, &'static str)> {
        self.left_out.read().iter().map(|(&name, &advice)| (name, advice)).collect()
    }

    /// The declaration of that name, if there is one.
    pub fn find(&self, name: &str) -> Option<Arc<Declaration>> {
        self.declarations.read().get(name).cloned()
    }

    /// The declaration of that name, or an error that suggests the nearest.
    pub fn get(&self, name: &str) -> Result<Arc<Declaration>> {
        self.find(name).ok_or_else(|| {
            let error = Error::unsupported(format!("there is no operator {name:?}"));
            match self.left_out.read().get(name) {
                Some(&advice) => error.help(advice),
                None => error.suggest(name, self.names()),
            }
        })
    }

    /// Every name, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.declarations.read().keys().cloned().collect();
        names.sort();
        names
    }
}
