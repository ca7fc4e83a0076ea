//! Chooses the layers that are part of a net in one phase, level and stage.

use demitasse_runtime::Result;

use crate::fields::Fields;

/// Caffe's `NetState`. The default is the test phase.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct State {
    pub is_training: bool,
    pub level: i32,
    pub stages: Vec<String>,
}

impl State {
    fn meets(&self, rule: &Fields) -> Result<bool> {
        let phase = rule.choice("phase", &["TRAIN", "TEST"])?;
        let levels = rule.get("min_level", i32::MIN)?..=rule.get("max_level", i32::MAX)?;
        let has = |stage: &String| self.stages.contains(stage);
        Ok(phase.is_none_or(|phase| (phase == "TRAIN") == self.is_training)
            && levels.contains(&self.level)
            && rule.all("stage")?.iter().all(has)
            && !rule.all("not_stage")?.iter().any(has))
    }

    /// Whether a layer meets one of its `include` rules, if it has any, and none of its `exclude` rules.
    pub(crate) fn includes(&self, layer: &Fields) -> Result<bool> {
        let verdicts = |name| layer.messages(name)?.iter().map(|rule| self.meets(rule)).collect::<Result<Vec<_>>>();
        let included = verdicts("include")?;
        let excluded = verdicts("exclude")?;
        Ok((included.is_empty() || included.contains(&true)) && !excluded.contains(&true))
    }
}
