/// What generalised advantage estimation needs to know of one step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Step {
    /// What the step earned.
    pub reward: f32,
    /// The value of what was seen before it.
    pub value: f32,
    /// The value of what it led to, before any reset.
    pub next_value: f32,
    /// The episode ended by its rules, so `next_value` does not count.
    pub terminated: bool,
    /// The episode was cut off, so `next_value` stands for the rest.
    pub truncated: bool,
}

/// Generalised advantage estimates (Schulman et al., arXiv 1506.02438) for one player's steps in a row.
pub fn advantages(steps: &[Step], gamma: f32, lambda: f32) -> Vec<f32> {
    let mut estimates = vec![0.0; steps.len()];
    let mut later = 0.0;
    for (estimate, step) in estimates.iter_mut().zip(steps).rev() {
        let surprise =
            step.reward - step.value + if step.terminated { 0.0 } else { gamma * step.next_value };
        later =
            surprise + if step.terminated || step.truncated { 0.0 } else { gamma * lambda * later };
        *estimate = later;
    }
    estimates
}
