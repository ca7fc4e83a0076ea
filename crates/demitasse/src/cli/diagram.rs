//! Lays out boxes and arrows from top to bottom, and writes them as SVG.

use layout::adt::dag::NodeHandle;
use layout::backends::svg::SVGWriter;
use layout::core::base::Orientation::TopToBottom;
use layout::core::color::Color;
use layout::core::format::Renderable;
use layout::core::geometry::Point;
use layout::core::style::StyleAttr;
use layout::std_shapes::render::render_arrow;
use layout::std_shapes::shapes::{Arrow, Element, ShapeKind};
use layout::topo::layout::VisualGraph;

const FONT_SIZE: usize = 13;
/// The width of a letter in a monospaced font, as a share of the font's size.
const LETTER_WIDTH: f64 = 0.61;
const OUTLINE: u32 = 0x5B6470FF;

/// A box with text in it.
pub(super) struct Block {
    pub lines: Vec<String>,
    /// As RGBA.
    pub colour: u32,
    /// The earlier blocks that have an arrow to it.
    pub sources: Vec<usize>,
}

fn element(block: &Block) -> Element {
    let letters = block.lines.iter().map(|line| line.chars().count()).max().unwrap_or(0);
    let font = FONT_SIZE as f64;
    let size = Point::new(font * (LETTER_WIDTH * letters as f64 + 1.5), font * (block.lines.len() as f64 + 1.0));
    let look = StyleAttr::new(Color::new(OUTLINE), 1, Some(Color::new(block.colour)), 5, FONT_SIZE);
    Element::create(ShapeKind::new_box(&block.lines.join("\n")), look, TopToBottom, size)
}

pub(super) fn svg(blocks: &[Block]) -> String {
    let mut arrow = Arrow::simple("");
    arrow.look = StyleAttr::new(Color::new(OUTLINE), 1, None, 0, FONT_SIZE);
    let mut graph = VisualGraph::new(TopToBottom);
    // The library's check for cycles walks every path, and each residual connection doubles their number.
    graph.dag.set_validate(false);
    let mut nodes = Vec::new();
    for block in blocks {
        let node = graph.add_node(element(block));
        for &source in &block.sources {
            graph.add_edge(arrow.clone(), nodes[source], node);
        }
        nodes.push(node);
    }
    if !blocks.is_empty() {
        // The library lays out only as part of drawing, so its own picture is thrown away.
        graph.do_it(false, false, false, &mut SVGWriter::new());
        straighten(&mut graph);
    }

    let mut writer = SVGWriter::new();
    for node in nodes {
        graph.element(node).render(false, &mut writer);
        for &next in graph.succ(node) {
            render_arrow(&mut writer, false, &route(&graph, node, next), &arrow);
        }
    }
    let background = r#"<rect width="100%" height="100%" fill="white"/><defs>"#;
    writer.finalize().replacen("Times, serif", "monospace", 1).replacen("<defs>", background, 1)
}

/// Puts all boxes that are alone in their row on one vertical line, and moves the rows below each along with it.
///
/// Otherwise every residual block shifts the rest of the net sideways, and a deep net becomes a wide diagonal.
fn straighten(graph: &mut VisualGraph) {
    let rows = graph.dag.ranks().clone();
    let alone = |graph: &VisualGraph, row: &[NodeHandle]| match row {
        [node] => Some(graph.pos(*node).center().x),
        _ => None,
    };
    let mut axis = rows.iter().find_map(|row| alone(graph, row)).unwrap_or(0.0);
    for row in &rows {
        axis = alone(graph, row).unwrap_or(axis);
        row.iter().for_each(|&node| graph.pos_mut(node).translate(Point::new(-axis, 0.0)));
    }
    let left = graph.iter_nodes().map(|node| graph.pos(node).bbox(true).0.x).fold(f64::INFINITY, f64::min);
    graph.iter_nodes().for_each(|node| graph.pos_mut(node).translate(Point::new(-left, 0.0)));
}

/// The box that an arrow leaves, the points at which it crosses other rows, and the box that it reaches.
fn route(graph: &VisualGraph, from: NodeHandle, next: NodeHandle) -> Vec<Element> {
    let onward = |&node: &NodeHandle| if graph.is_connector(node) { graph.succ(node).first().copied() } else { None };
    let nodes = [from].into_iter().chain(std::iter::successors(Some(next), onward));
    nodes.map(|node| graph.element(node).clone()).collect()
}
