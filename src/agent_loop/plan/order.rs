//! Works out which of a plan's tasks wait for which, and how they divide into shards.

use std::collections::HashMap;

use super::{Plan, Problem};
use crate::config::looping::Shard;

/// Ordering takes quadratic time.
const MAX_ORDERED_TASKS: usize = 2000;
/// A task's text goes into an environment variable, which Linux limits to 128 KiB.
const MAX_TASK_BYTES: usize = 64 << 10;

/// The order of a plan's tasks, each of which is given by its position in the plan.
pub struct Order {
    /// For each task, those that must be finished before it starts.
    pub needs: Vec<Vec<usize>>,
    /// All tasks, the most urgent first.
    pub by_priority: Vec<usize>,
}

impl Order {
    pub fn of(plan: &Plan) -> Result<Self, Problem> {
        let (tasks, mut positions) = (&plan.tasks, HashMap::new());
        match tasks.len() {
            _ if plan.has_open_fence => return Err(Problem::OpenFence),
            0 => return Err(Problem::Empty),
            count if count > MAX_ORDERED_TASKS => return Err(Problem::TooManyTasks(MAX_ORDERED_TASKS)),
            _ => {}
        }
        for (position, task) in tasks.iter().enumerate() {
            if positions.insert(&task.id, position).is_some() {
                return Err(Problem::DuplicateId(task.id.clone()));
            } else if task.text.len() > MAX_TASK_BYTES {
                return Err(Problem::LongTask(task.id.clone()));
            }
        }
        let needs = tasks.iter().map(|task| {
            let unknown = |id: &String| Problem::UnknownId { task: task.id.clone(), id: id.clone() };
            let named = task.depends_on.iter().map(|id| positions.get(id).copied().ok_or_else(|| unknown(id)));
            named.chain((0..tasks.len()).filter(|&other| tasks[other].stage < task.stage).map(Ok)).collect()
        });
        let mut order = Self { needs: needs.collect::<Result<_, _>>()?, by_priority: (0..tasks.len()).collect() };
        order.by_priority.sort_by(|&one, &other| tasks[one].rank().total_cmp(&tasks[other].rank()));
        order
            .cycle()
            .map_or(Ok(order), |cycle| Err(Problem::Cycle(cycle.iter().map(|&it| tasks[it].id.clone()).collect())))
    }

    /// Returns a chain of tasks that ends with its first, if there is one.
    fn cycle(&self) -> Option<Vec<usize>> {
        let mut can_start = vec![false; self.needs.len()];
        let blocker = |can_start: &[bool], task: usize| self.needs[task].iter().copied().find(|&it| !can_start[it]);
        while let Some(task) = (0..can_start.len()).find(|&it| !can_start[it] && blocker(&can_start, it).is_none()) {
            can_start[task] = true;
        }
        // Each task that is left waits for another that is left, so following them must come back to one.
        let mut chain = vec![can_start.iter().position(|can| !can)?];
        loop {
            let next = blocker(&can_start, *chain.last()?)?;
            let first = chain.iter().position(|&task| task == next);
            chain.push(next);
            if let Some(first) = first {
                return Some(chain.split_off(first));
            }
        }
    }

    /// Returns for each task whether it is in `shard`. Tasks that are linked by dependencies form a group, and each group
    /// goes to the shard with the fewest tasks so far. Ticks play no part, so every machine finds the same shares.
    pub fn share(&self, shard: Shard) -> Vec<bool> {
        let mut group_of: Vec<usize> = (0..self.needs.len()).collect();
        for (task, needed) in
            self.needs.iter().enumerate().flat_map(|(task, needs)| needs.iter().map(move |it| (task, *it)))
        {
            let (kept, joined) = (group_of[task].min(group_of[needed]), group_of[task].max(group_of[needed]));
            if kept != joined {
                group_of.iter_mut().filter(|group| **group == joined).for_each(|group| *group = kept);
            }
        }
        let size = |group: usize| group_of.iter().filter(|it| **it == group).count();
        let mut groups: Vec<usize> = (0..group_of.len()).filter(|&task| group_of[task] == task).collect();
        groups.sort_by_cached_key(|&group| std::cmp::Reverse(size(group)));
        let mut loads = vec![0; shard.count.min(groups.len())];
        groups.retain(|&group| {
            let lightest = (0..loads.len()).min_by_key(|&shard| loads[shard]).unwrap_or(0);
            loads[lightest] += size(group);
            lightest + 1 == shard.number
        });
        group_of.iter().map(|group| groups.contains(group)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a story's id, followed by those that it depends on.
    fn order(stories: &str) -> Result<Order, Problem> {
        let story = |word: &str| {
            let ids: Vec<String> = word.chars().map(String::from).collect();
            serde_json::json!({"id": ids[0], "dependsOn": ids[1..]})
        };
        let stories: Vec<_> = stories.split_whitespace().map(story).collect();
        Order::of(&Plan::parse(serde_json::json!({"userStories": stories}).to_string().into())?)
    }

    #[test]
    fn a_plan_that_can_never_finish_is_refused() {
        for (stories, problem) in [
            ("", "it has no task"),
            ("a a", "two tasks have the id a"),
            ("a bx", "b depends on x"),
            ("aa", "cycle: a needs a"),
            ("ab bc cd db e", "cycle: b needs c needs d needs b"),
        ] {
            assert!(order(stories).err().unwrap().to_string().contains(problem), "{stories}");
        }
    }

    #[test]
    fn shards_are_even_and_keep_dependencies_together() {
        let order = order("a b ce d e fce g").unwrap();
        let share = |number, count| {
            let is_in = order.share(Shard { number, count });
            "abcdefg".chars().zip(is_in).filter_map(|(id, is_in)| is_in.then_some(id)).collect::<String>()
        };
        assert_eq!([share(1, 2), share(2, 2), share(1, 1), share(9, usize::MAX)], ["cefg", "abd", "abcdefg", ""]);
    }
}
