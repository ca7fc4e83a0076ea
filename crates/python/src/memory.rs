//! The algorithms behind `memonger`. Messages cross as bytes.

use std::collections::{HashMap, HashSet};

use demitasse_graph::memory::{self, Lifetime};
use demitasse_proto::{Message, NetDef};
use demitasse_runtime::{Result, ensure, guarded};
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::registry;

type Range = (i64, i64, u64);
type Groups = Vec<Vec<(String, Range)>>;

fn with_net<T>(net: &[u8], body: impl FnOnce(&mut NetDef) -> Result<T>) -> PyResult<T> {
    guarded(|| body(&mut NetDef::decode(net)?)).or_raise()
}

#[pyfunction]
pub fn group_lifetimes(ranges: Vec<Range>, groups: Vec<Vec<usize>>, largest_first: bool) -> PyResult<Vec<Vec<usize>>> {
    let lifetimes: Vec<_> = ranges.into_iter().map(|(first, last, size)| Lifetime { first, last, size }).collect();
    guarded(|| {
        ensure!(groups.iter().flatten().all(|&index| index < lifetimes.len()), "a group names an unknown range");
        Ok(memory::group_lifetimes(&lifetimes, groups, largest_first))
    })
    .or_raise()
}

#[pyfunction]
pub fn share_blobs(
    net: &[u8],
    allowed: HashSet<String>,
    sizes: HashMap<String, u64>,
    largest_first: bool,
) -> PyResult<(Vec<u8>, Groups)> {
    with_net(net, |net| {
        let groups = memory::share_blobs(registry(), net, &allowed, &sizes, largest_first)?;
        let plain = |(name, Lifetime { first, last, size })| (name, (first, last, size));
        Ok((net.encode(), groups.into_iter().map(|group| group.into_iter().map(plain).collect()).collect()))
    })
}

#[pyfunction]
pub fn release_blobs(net: &[u8], allowed: HashSet<String>) -> PyResult<Vec<u8>> {
    with_net(net, |net| memory::release_blobs(registry(), net, &allowed).map(|()| net.encode()))
}

#[pyfunction]
pub fn dependencies(net: &[u8]) -> PyResult<Vec<(usize, usize)>> {
    with_net(net, |net| Ok(memory::dependencies(&net.op).into_iter().collect()))
}

#[pyfunction]
pub fn same_wiring(a: &[u8], b: &[u8]) -> PyResult<bool> {
    with_net(a, |a| Ok(memory::same_wiring(&a.op, &NetDef::decode(b)?.op)))
}
