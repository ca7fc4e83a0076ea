//! Finds the blobs that cannot be values, because they can change without being written by name.

use std::collections::{HashMap, HashSet};

use demitasse_ops::registry;
use demitasse_ops::roles::WorkspaceRoles;
use demitasse_proto::OperatorDef;

use super::blob_use::{InnerBlobs, inner_nets};

/// The blobs that stay in one workspace from run to run. Every operator that names one runs there.
///
/// A blob is pinned if it shares memory with another, and a write to one of them can show in the other.
#[derive(Clone, Default)]
pub struct Pinned {
    /// Set if an operator can reach any blob, as a Python function that is given the workspace can.
    is_everything: bool,
    names: HashSet<String>,
}

impl Pinned {
    /// The pinned blobs of a net from which the caller takes `outputs`.
    pub fn find(operators: &[OperatorDef], outputs: &[String]) -> Self {
        let mut timeline = Timeline::default();
        timeline.add(operators, false);
        for name in outputs {
            timeline.blobs.entry(name).or_default().last_read = Some(usize::MAX);
        }
        let unsafe_groups = timeline.groups().into_iter().filter(|group| !timeline.acts_as_copies(group));
        Self { is_everything: timeline.reaches_everything, names: unsafe_groups.flatten().map(Into::into).collect() }
    }

    /// Whether a blob is pinned.
    pub fn contains(&self, name: &str) -> bool {
        self.is_everything || self.names.contains(name)
    }

    /// Whether a blob is pinned because it shares memory.
    pub fn is_aliased(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Whether every blob is pinned, even those that the net does not name.
    pub fn is_everything(&self) -> bool {
        self.is_everything
    }

    /// Whether no blob is.
    pub fn is_empty(&self) -> bool {
        !self.is_everything && self.names.is_empty()
    }

    /// Whether an operator, or a net in its arguments, names a pinned blob.
    pub fn is_named_by(&self, operator: &OperatorDef) -> bool {
        let mut listed = operator.input.iter().chain(&operator.output);
        let mut inner = inner_nets(operator).flatten();
        self.is_everything
            || (!self.names.is_empty()
                && (listed.any(|name| self.contains(name)) || inner.any(|inner| self.is_named_by(inner))))
    }
}

/// How a net uses one blob. Times count its operators from one.
#[derive(Default)]
struct History<'a> {
    is_source: bool,
    last_read: Option<usize>,
    writes: Vec<usize>,
    /// When an operator first made it share memory, and with which blobs.
    shared_since: Option<usize>,
    partners: Vec<&'a str>,
    /// Set if it is shared in a loop, or was in use before it became the alias of another.
    is_reused: bool,
}

#[derive(Default)]
struct Timeline<'a> {
    now: usize,
    blobs: HashMap<&'a str, History<'a>>,
    reaches_everything: bool,
}

impl<'a> Timeline<'a> {
    fn add(&mut self, operators: &'a [OperatorDef], is_repeated: bool) {
        for operator in operators {
            let Some(declaration) = registry().find(operator.kind()) else { continue };
            self.now += 1;
            self.reaches_everything |= declaration.uses_whole_workspace(operator);
            operator.input.iter().for_each(|name| self.read(name));
            if declaration.shares_memory() {
                self.share(operator, is_repeated);
                continue;
            }
            if declaration.has_inline_nets {
                inner_nets(operator).for_each(|net| self.add(net, is_repeated || !declaration.branches()));
            }
            // A loop reads again what its last pass wrote.
            let inner = if declaration.branches() { InnerBlobs::default() } else { InnerBlobs::of(operator) };
            self.now += 1;
            inner.reads.iter().for_each(|name| self.read(name));
            for name in
                operator.output.iter().map(String::as_str).chain(inner.reads.intersection(&inner.writes).copied())
            {
                self.blobs.entry(name).or_default().writes.push(self.now);
            }
        }
    }

    fn read(&mut self, name: &'a str) {
        let blob = self.blobs.entry(name).or_insert_with(|| History { is_source: true, ..History::default() });
        blob.last_read = Some(self.now);
    }

    fn share(&mut self, operator: &'a OperatorDef, is_repeated: bool) {
        for name in &operator.output {
            let is_reused = is_repeated || self.blobs.contains_key(name.as_str());
            self.blobs.entry(name).or_default().is_reused |= is_reused;
        }
        let names: Vec<_> = operator.input.iter().chain(&operator.output).map(String::as_str).collect();
        for &name in &names {
            let blob = self.blobs.entry(name).or_default();
            blob.shared_since.get_or_insert(self.now);
            blob.partners.push(names[0]);
            self.blobs.entry(names[0]).or_default().partners.push(name);
        }
    }

    /// The sets of blobs that share memory with each other.
    fn groups(&self) -> Vec<Vec<&'a str>> {
        let mut seen = HashSet::new();
        let mut groups = Vec::new();
        for (&name, _) in self.blobs.iter().filter(|(_, blob)| blob.shared_since.is_some()) {
            let mut group = Vec::new();
            let mut pending = vec![name];
            while let Some(member) = pending.pop() {
                if seen.insert(member) {
                    group.push(member);
                    pending.extend(&self.blobs[member].partners);
                }
            }
            groups.push(group);
        }
        groups
    }

    /// Whether no reader could tell if the blobs of a group were copies of each other.
    fn acts_as_copies(&self, group: &[&str]) -> bool {
        let members: Vec<_> = group.iter().map(|name| &self.blobs[name]).collect();
        if members.iter().any(|member| member.is_reused) {
            return false;
        }
        // A source is read again by the next run, and a blob that nothing reads is one of the net's results.
        let is_read_after = |member: &History<'_>, time: usize| {
            member.is_source || member.last_read.is_none_or(|read| read > time || member.writes.last() >= Some(&read))
        };
        members.iter().enumerate().all(|(position, member)| {
            let Some(&write) = member.writes.iter().find(|&&write| Some(write) > member.shared_since) else {
                return true;
            };
            members.iter().enumerate().all(|(other, partner)| other == position || !is_read_after(partner, write))
        })
    }
}
