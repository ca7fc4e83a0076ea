//! Saving memory in a net that runs in a workspace, by giving blobs one name or by freeing them.
//!
//! Every net runs its operators in order, so a blob is dead after the last operator that names it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Registry, Result};

use crate::{Renames, blob_devices, rename_blobs, ssa};

/// The positions of the first and the last operator that need a blob, and its size.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Lifetime {
    pub first: i64,
    pub last: i64,
    pub size: u64,
}

/// Puts each of `lifetimes` into the group nearest to it in size that it does not overlap, or else into a new one.
///
/// `groups` may already hold some. The others are taken in their order, or with `largest_first` by size.
pub fn group_lifetimes(lifetimes: &[Lifetime], mut groups: Vec<Vec<usize>>, largest_first: bool) -> Vec<Vec<usize>> {
    let placed: HashSet<_> = groups.iter().flatten().copied().collect();
    let mut order: Vec<_> = (0..lifetimes.len()).filter(|index| !placed.contains(index)).collect();
    if largest_first {
        order.sort_by_key(|&index| Reverse(lifetimes[index].size));
    }
    for index in order {
        let Lifetime { first, last, size } = lifetimes[index];
        let is_apart = |&other: &usize| lifetimes[other].last < first || last < lifetimes[other].first;
        let misfit =
            |group: &[usize]| group.iter().map(|&other| lifetimes[other].size).max().map(|most| most.abs_diff(size));
        match groups.iter_mut().filter(|group| group.iter().rev().all(is_apart)).min_by_key(|group| misfit(group)) {
            Some(group) => group.push(index),
            None => groups.push(vec![index]),
        }
    }
    groups.iter_mut().for_each(|group| group.sort_by_key(|&index| lifetimes[index].first));
    groups
}

/// A blob that a net writes afresh in each run, and reads after it last writes it.
struct Temporary<'a> {
    name: &'a str,
    lifetime: Lifetime,
    device: (i32, i32),
}

/// Every blob that the nets inside an operator name.
fn inner_blobs<'a>(operator: &'a OperatorDef, names: &mut HashSet<&'a str>) {
    let nets = operator.arg.iter().flat_map(|argument| argument.n.as_deref().into_iter().chain(&argument.nets));
    for inner in nets.flat_map(|net| &net.op) {
        names.extend(inner.input.iter().chain(&inner.output).map(String::as_str));
        inner_blobs(inner, names);
    }
}

/// The temporaries among `allowed`, in the order in which they are first written.
fn temporaries<'a>(registry: &Registry, net: &'a NetDef, allowed: &HashSet<String>) -> Result<Vec<Temporary<'a>>> {
    let mut kept: HashSet<_> = net.external_output.iter().map(String::as_str).collect();
    kept.extend(ssa::free_inputs(&net.op));
    let mut found = Vec::<Temporary>::new();
    let mut places = HashMap::new();
    let mut unread = HashSet::new();
    for (position, operator) in (0..).zip(&net.op) {
        let declaration = registry.get(operator.kind()).map_err(|error| error.in_operator(None, operator))?;
        // These may alias their blobs, or find in an output what an earlier run left there.
        let may_alias = declaration.needs_workspace() && !operator.kind().starts_with("RecurrentNetwork");
        if may_alias || (!declaration.is_pure && operator.input.is_empty()) {
            kept.extend(operator.input.iter().chain(&operator.output).map(String::as_str));
        }
        inner_blobs(operator, &mut kept);
        let [_, devices] = blob_devices(registry, operator)?;
        for (name, device) in operator.output.iter().zip(devices) {
            places.entry(name).or_insert_with(|| {
                let device = (device.device_type.unwrap_or_default(), device.cuda_gpu_id.unwrap_or_default());
                found.push(Temporary { name, lifetime: Lifetime { first: position, last: position, size: 1 }, device });
                found.len() - 1
            });
        }
        for &place in operator.input.iter().chain(&operator.output).filter_map(|name| places.get(name)) {
            found[place].lifetime.last = position;
        }
        operator.input.iter().for_each(|name| _ = unread.remove(name.as_str()));
        unread.extend(operator.output.iter().map(String::as_str));
    }
    found.retain(|blob| allowed.contains(blob.name) && !kept.contains(blob.name) && !unread.contains(blob.name));
    Ok(found)
}

/// Gives one name to blobs among `allowed` that lie on one device and are never needed together.
///
/// Returns the groups. One with several blobs is named as its first with `_shared` after it.
pub fn share_blobs(
    registry: &Registry,
    net: &mut NetDef,
    allowed: &HashSet<String>,
    sizes: &HashMap<String, u64>,
    largest_first: bool,
) -> Result<Vec<Vec<(String, Lifetime)>>> {
    let mut by_device = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for Temporary { name, lifetime, device } in temporaries(registry, net, allowed)? {
        let size = sizes.get(name).copied().unwrap_or(lifetime.size);
        by_device.entry(device).or_default().extend([(name.to_owned(), Lifetime { size, ..lifetime })]);
    }
    let mut groups = Vec::<Vec<_>>::new();
    for (names, lifetimes) in by_device.values() {
        let members = group_lifetimes(lifetimes, Vec::new(), largest_first).into_iter();
        groups.extend(members.map(|group| group.iter().map(|&at| (names[at].clone(), lifetimes[at])).collect()));
    }
    let mut taken: HashSet<_> = net.op.iter().flat_map(|each| each.input.iter().chain(&each.output)).cloned().collect();
    let mut renames = Renames::default();
    for group in groups.iter().filter(|group| group.len() > 1) {
        let mut shared = group[0].0.clone();
        while !taken.insert(shared.clone()) {
            shared += "_shared";
        }
        renames.extend(group.iter().map(|(name, _)| (name.clone(), shared.clone())));
    }
    rename_blobs(net, &renames);
    Ok(groups)
}

/// Adds a `Free` after the last use of each temporary among `allowed`.
pub fn release_blobs(registry: &Registry, net: &mut NetDef, allowed: &HashSet<String>) -> Result<()> {
    let mut releases = vec![Vec::new(); net.op.len()];
    for Temporary { name, lifetime, .. } in temporaries(registry, net, allowed)? {
        releases[lifetime.last as usize].push(OperatorDef::new("Free", [name], [name]));
    }
    let steps = std::mem::take(&mut net.op).into_iter().zip(releases);
    net.op = steps.flat_map(|(operator, releases)| std::iter::once(operator).chain(releases)).collect();
    Ok(())
}

/// The pairs of positions whose order matters, because one operator writes a blob that the other names.
pub fn dependencies(operators: &[OperatorDef]) -> BTreeSet<(usize, usize)> {
    let mut pairs = BTreeSet::new();
    let mut uses = HashMap::<&str, Vec<(usize, bool)>>::new();
    for (position, operator) in operators.iter().enumerate() {
        let reads = operator.input.iter().map(|name| (name, false));
        for (name, writes) in reads.chain(operator.output.iter().map(|name| (name, true))) {
            let earlier = uses.entry(name).or_default();
            let conflicts = earlier.iter().filter(|&&(other, wrote)| other < position && (writes || wrote));
            pairs.extend(conflicts.map(|&(other, _)| (other, position)));
            earlier.push((position, writes));
        }
    }
    pairs
}

/// Whether two lists have the same operators wired in the same way, whatever their blobs are called.
pub fn same_wiring(a: &[OperatorDef], b: &[OperatorDef]) -> bool {
    fn sources(operators: &[OperatorDef]) -> impl Iterator<Item = Vec<Option<(usize, usize)>>> {
        let mut writers = HashMap::new();
        operators.iter().enumerate().map(move |(position, operator)| {
            let sources = operator.input.iter().map(|name| writers.get(name).copied()).collect();
            writers.extend(operator.output.iter().enumerate().map(|(output, name)| (name, (position, output))));
            sources
        })
    }
    let is_alike = |(a, b): (&OperatorDef, &OperatorDef)| {
        a.kind() == b.kind() && a.device_option == b.device_option && a.engine == b.engine
    };
    sources(a).eq(sources(b)) && a.iter().zip(b).all(is_alike)
}
