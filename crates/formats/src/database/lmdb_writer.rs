//! Writing an LMDB in one pass: large values as they come, then the tree from its leaves up, and last the header.

use std::collections::BTreeMap;
use std::io::{self, Seek, Write};
use std::path::Path;

use super::LMDB_FILE;
use super::lmdb::{BRANCH, LARGE_VALUE, LEAF, MAGIC, META, NO_PAGE, NODE_HEADER, OVERFLOW, PAGE_HEADER, VERSION};
use crate::draft::Draft;
use crate::{Error, Result};

const PAGE_SIZE: usize = 4096;
const LONGEST_KEY: usize = 511;
/// Any two nodes must fit one page.
const LARGEST_NODE: usize = (PAGE_SIZE - PAGE_HEADER) / 2 - 2;
/// LMDB's own database of free pages has this flag.
const INTEGER_KEYS: u16 = 8;

pub(super) struct Builder {
    draft: Draft,
    /// The leaves' nodes, by key.
    nodes: BTreeMap<Vec<u8>, Vec<u8>>,
    pages: u64,
}

/// A node holds 48 bits of its own: a child's page, or a value's size and flags.
fn node(number: u64, key: &[u8], data: &[u8]) -> Vec<u8> {
    let mut node = [&number.to_le_bytes()[..6], &(key.len() as u16).to_le_bytes(), key, data].concat();
    node.resize(node.len().next_multiple_of(2), 0);
    node
}

fn page_header(page: u64, flags: u16, rest: u32) -> Vec<u8> {
    [&page.to_le_bytes()[..], &[0; 2], &flags.to_le_bytes(), &rest.to_le_bytes()].concat()
}

impl Builder {
    pub fn create(folder: &Path) -> Result<Self> {
        if !folder.is_dir() {
            std::fs::create_dir(folder).map_err(Error::io(folder))?;
        }
        let mut draft = Draft::create(&folder.join(LMDB_FILE))?;
        draft.file.write_all(&[0; 2 * PAGE_SIZE]).map_err(Error::io(folder))?;
        Ok(Self { draft, nodes: BTreeMap::new(), pages: 2 })
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let (1..=LONGEST_KEY, Ok(size)) = (key.len(), u32::try_from(value.len())) else {
            let found = format!("a record has a key of {} bytes and a value of {}", key.len(), value.len());
            let problem = format!("{found}, but LMDB takes keys of 1 to {LONGEST_KEY} bytes and values below 4 GiB");
            return Err(Error::new(&self.draft.destination, problem));
        };
        let node = if NODE_HEADER + key.len() + value.len() <= LARGEST_NODE {
            node(size.into(), key, value)
        } else {
            let page = self.write_overflow(value).map_err(Error::io(&self.draft.destination))?;
            node(u64::from(size) | u64::from(LARGE_VALUE) << 32, key, &page.to_le_bytes())
        };
        self.nodes.insert(key.into(), node);
        Ok(())
    }

    fn write_overflow(&mut self, value: &[u8]) -> io::Result<u64> {
        let (first, count) = (self.pages, (PAGE_HEADER + value.len()).div_ceil(PAGE_SIZE));
        let padding = &[0; PAGE_SIZE][..count * PAGE_SIZE - PAGE_HEADER - value.len()];
        for part in [&page_header(first, OVERFLOW, count as u32), value, padding] {
            self.draft.file.write_all(part)?;
        }
        self.pages += count as u64;
        Ok(first)
    }

    /// Writes keys with their nodes as one level of the tree, and gives those of the level above.
    fn write_level(&mut self, flags: u16, mut rest: &[(Vec<u8>, Vec<u8>)]) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut parents = Vec::new();
        while let Some((first_key, _)) = rest.first() {
            let sizes = rest.iter().scan(PAGE_HEADER, |used, (_, node)| {
                *used += 2 + node.len();
                Some(*used)
            });
            let mut count = sizes.take_while(|&used| used <= PAGE_SIZE).count();
            // LMDB refuses a branch with one child.
            count -= usize::from(flags == BRANCH && rest.len() == count + 1);
            let (mut page, mut upper) = ([0; PAGE_SIZE], PAGE_SIZE);
            for (slot, (_, node)) in rest[..count].iter().enumerate() {
                upper -= node.len();
                page[upper..][..node.len()].copy_from_slice(node);
                page[PAGE_HEADER + 2 * slot..][..2].copy_from_slice(&(upper as u16).to_le_bytes());
            }
            let free_space = (PAGE_HEADER + 2 * count) as u32 | (upper as u32) << 16;
            page[..PAGE_HEADER].copy_from_slice(&page_header(self.pages, flags, free_space));
            self.draft.file.write_all(&page)?;
            parents.push((first_key.clone(), node(self.pages, first_key, &[])));
            self.pages += 1;
            rest = &rest[count..];
        }
        Ok(parents)
    }

    fn write_tree(&mut self) -> io::Result<()> {
        let records: Vec<_> = std::mem::take(&mut self.nodes).into_iter().collect();
        let overflow_pages = self.pages - 2;
        let mut level = self.write_level(LEAF, &records)?;
        let (leaves, mut depth) = (level.len() as u64, u16::from(!records.is_empty()));
        while level.len() > 1 {
            level = self.write_level(BRANCH, &level)?;
            depth += 1;
        }
        let branches = self.pages - 2 - overflow_pages - leaves;
        let root = if records.is_empty() { NO_PAGE } else { self.pages - 1 };
        let free_tree = [PAGE_SIZE as u64 | u64::from(INTEGER_KEYS) << 32, 0, 0, 0, 0, NO_PAGE];
        let main_tree = [u64::from(depth) << 48, branches, leaves, overflow_pages, records.len() as u64, root];
        self.draft.file.rewind()?;
        // Each header is that of the transaction with its number, and both name the same tree.
        for number in 0..2 {
            let start = [u64::from(MAGIC) | u64::from(VERSION) << 32, 0, self.pages * PAGE_SIZE as u64];
            let words = [&start[..], &free_tree, &main_tree, &[self.pages - 1, number]].concat();
            let mut page = page_header(number, META, 0);
            page.extend(words.iter().flat_map(|word| word.to_le_bytes()));
            page.resize(PAGE_SIZE, 0);
            self.draft.file.write_all(&page)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.write_tree().map_err(Error::io(&self.draft.destination))?;
        self.draft.publish()
    }
}
