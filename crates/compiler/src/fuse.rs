//! Moves each element-wise step into the step that feeds it.

use crate::graph::{Action, Graph, Step};

pub(crate) fn fuse(graph: &mut Graph) {
    let (counts, writers) = (graph.use_counts(), graph.writers());
    let mut steps: Vec<Option<Step>> = std::mem::take(&mut graph.steps).into_iter().map(Some).collect();
    for position in 0..steps.len() {
        let (earlier, [slot, ..]) = steps.split_at_mut(position) else { break };
        let Some(step) = slot else { continue };
        // Either operand of a sum will do. The later one's own input is likelier to be in the cache still.
        let mut operands: Vec<_> = step.inputs.iter().copied().filter(|&input| counts[input] == 1).collect();
        operands.sort_by_key(|&input| std::cmp::Reverse(writers[input]));
        for operand in operands {
            let (Action::Pointwise(next), Some(writer)) = (&step.action, writers[operand]) else { continue };
            let Some(tail) = earlier[writer].as_mut().and_then(Step::tail_mut) else { continue };
            let Some(both) = tail.then(next) else { continue };
            *tail = both;
            // The fused step takes the later place, where the other operand of a sum is ready.
            let Some(mut fused) = earlier[writer].take() else { continue };
            fused.inputs.extend(step.inputs.iter().filter(|&&input| input != operand));
            fused.operators.append(&mut step.operators);
            fused.flops += step.flops;
            *step = Step { outputs: std::mem::take(&mut step.outputs), ..fused };
            break;
        }
    }
    graph.steps = steps.into_iter().flatten().collect();
}
