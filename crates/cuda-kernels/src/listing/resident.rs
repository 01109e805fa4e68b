//! The form of a plan's only kernel that stays on the card: see `resident.cuh`.

use super::Listing;

/// What the resident form needs besides the kernel's own shared memory and its table.
const SPARE_BYTES: usize = 64;

#[derive(Clone, Copy)]
pub struct Resident {
    pub class: usize,
    /// A position in `Listing::sources`.
    pub source: usize,
}

impl Listing {
    /// Adds that form for the smallest calls, or says why there is none.
    pub fn add_resident(&mut self) {
        let class = self.resident_class().map_err(|why| format!("the model cannot stay on the card: {why}"));
        self.resident = Some(class.map(|class| {
            let source = &self.sources[self.classes[class].entries[0].source];
            self.sources.push(format!("#define STAYS_ON_CARD\n{source}"));
            Resident { class, source: self.sources.len() - 1 }
        }));
    }

    fn resident_class(&self) -> Result<usize, String> {
        let (mut sizes, least) = (self.sizes.sizes(), self.sizes.nearest(|range| range.min.max(range.max.min(1))));
        let runs = least.is_some_and(|call| {
            let values = |input: usize| call[input].values.as_deref().unwrap_or_default();
            self.sizes.run(&mut sizes, |input| &call[input].shape, values, 0).is_ok()
        });
        let number = if runs { self.class(&sizes) } else { 0 };
        let class = &self.classes[number];
        let place = |at: usize| self.origins(&class.entries[at].launch).first().map(|name| unstall_ir::escaped(name));
        match &class.entries[..] {
            _ if !self.plan.graph.states.is_empty() => Err("it has a state".into()),
            [only] if only.launch.signals && class.inline => {
                let bytes = only.launch.shared_bytes as usize + 8 * class.table.slots.len() + SPARE_BYTES;
                if bytes <= self.target.shared_bytes as usize {
                    Ok(number)
                } else {
                    Err("its rows fill the card's shared memory".into())
                }
            }
            [only] if only.launch.signals => Err("it checks indices, so it can fail".into()),
            [] | [_] => Err("it is no chain of small layers that each work within rows".into()),
            several => Err(format!(
                "it takes {} kernels, the second from {} on, and only small layers that each work within rows make one",
                several.len(),
                place(1).unwrap_or_default()
            )),
        }
    }
}
