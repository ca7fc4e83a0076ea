//! Finds the facts of values from those of the sources, and folds constants on the way.

use demitasse_runtime::{ErrorKind, Fact, Result, interrupt, truth};

use crate::{Block, Graph, Node};

impl Graph {
    /// Drops what the outputs do not need, completes the facts, and drops what those show to be constant or never run.
    pub fn simplify(&mut self) -> Result<()> {
        self.prune();
        let mut facts = self.facts.clone();
        self.infer(&mut facts)?;
        self.facts = facts;
        self.inline_decided_branches()?;
        self.prune();
        Ok(())
    }

    /// Forgets what is known of the values that nodes write, so that the sources can be given other facts.
    pub fn forget_computed_facts(&mut self) {
        for (fact, writer) in self.facts.iter_mut().zip(&self.writers) {
            if writer.is_some() {
                *fact = Fact::default();
            }
        }
    }

    /// Completes `facts`, which has one for each value. Pure operators on constants are run.
    pub fn infer(&self, facts: &mut [Fact]) -> Result<()> {
        self.infer_block(&self.body, facts)
    }

    fn infer_block(&self, block: &Block, facts: &mut [Fact]) -> Result<()> {
        block.nodes.iter().try_for_each(|&node| self.infer_node(&self[node], facts))
    }

    /// Sets the facts of a node's outputs from those of its inputs.
    pub fn infer_node(&self, node: &Node, facts: &mut [Fact]) -> Result<()> {
        interrupt::current().check()?;
        let found = if node.is_branch() {
            self.infer_branch(node, facts)?
        } else if let Some(parts) = node.as_loop() {
            self.infer_loop(node, &parts, facts)?
        } else if node.blob_names.is_some() {
            infer_in_workspace(node, facts)
        } else {
            infer_operator(node, facts)?
        };
        for (&output, fact) in node.outputs.iter().zip(found) {
            facts[output] = fact;
        }
        Ok(())
    }

    fn infer_branch(&self, node: &Node, facts: &mut [Fact]) -> Result<Vec<Fact>> {
        if let Some(side) = node.decided_side(facts)? {
            self.infer_block(side, facts)?;
            return Ok(side.outputs.iter().map(|&output| facts[output].clone()).collect());
        }
        node.blocks.iter().try_for_each(|side| self.infer_block_that_may_not_run(side, facts))?;
        let pairs = node.blocks[0].outputs.iter().zip(&node.blocks[1].outputs);
        Ok(pairs.map(|(&a, &b)| facts[a].either(&facts[b])).collect())
    }

    /// A node that fails here only has unknown outputs: a condition may keep it from the very inputs that it fails for.
    pub(crate) fn infer_block_that_may_not_run(&self, block: &Block, facts: &mut [Fact]) -> Result<()> {
        for node in block.nodes.iter().map(|&id| &self[id]) {
            match self.infer_node(node, facts) {
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Err(_) => node.outputs.iter().for_each(|&output| facts[output] = facts[output].without_shape()),
                Ok(()) => {}
            }
        }
        Ok(())
    }
}

impl Node {
    /// The side of a branch that runs, if the facts tell.
    pub fn decided_side(&self, facts: &[Fact]) -> Result<Option<&Block>> {
        let Some(condition) = &facts[self.inputs[0]].value else { return Ok(None) };
        let holds = truth(condition, "of an If").map_err(|error| self.operator.blame(error))?;
        Ok(Some(&self.blocks[usize::from(!holds)]))
    }
}

fn infer_operator(node: &Node, facts: &[Fact]) -> Result<Vec<Fact>> {
    let inputs = node.input_facts(facts);
    let constants: Option<Vec<_>> = inputs.iter().map(|fact| fact.to_value()).collect();
    match constants {
        Some(constants) if node.operator.declaration().is_pure && !node.has_effects => {
            Ok(node.operator.evaluate_narrow(constants)?.iter().map(Fact::from).collect())
        }
        _ => node.operator.infer(&inputs),
    }
}

/// Types and shapes only, and no error: another operator may change a blob behind the graph's back.
fn infer_in_workspace(node: &Node, facts: &[Fact]) -> Vec<Fact> {
    let listed = &node.input_facts(facts)[..node.operator.definition().input.len()];
    let found = node.operator.infer(listed).unwrap_or_default();
    let mut found: Vec<_> = found.into_iter().map(|fact| Fact { value: None, ..fact }).collect();
    found.resize(node.outputs.len(), Fact::default());
    found
}
