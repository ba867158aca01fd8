//! Runs the planner's fuzzing check on guests made from fixed seeds, as an ordinary test that needs no libFuzzer.

use louver_fuzz::planner::check;

#[test]
fn stays_in_bounds_and_in_shape_for_seeded_guests() {
    let outcomes: Vec<_> = (0..3000)
        .map(|seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut data = vec![0; random.usize(..8192)];
            random.fill(&mut data);
            std::panic::catch_unwind(|| check(&data)).unwrap_or_else(|_| panic!("seed {seed}"))
        })
        .collect();

    // The guests must get far enough to matter, and some must meet each limit.
    let planned = outcomes.iter().filter(|outcome| outcome.planned).count();
    assert!(planned > 200, "only {planned} guests got a plan");
    assert!(outcomes.iter().any(|outcome| outcome.pages >= 256));
    assert!(outcomes.iter().any(|outcome| outcome.reads >= 30_000));
}
