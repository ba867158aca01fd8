//! Runs the commands of `louver lib`, by calling `louver_lib`. Two of them, `domain` and `monitor`, are hidden: they
//! are the helper processes that the launcher starts.

use crate::cli::libraries::LibCommand;
use crate::render::Draft;
use crate::verdict::{Verdict, good_if, show};

pub fn run(command: LibCommand, json: bool) -> louver_lib::Result<Verdict> {
    Ok(match command {
        LibCommand::Run(launch) => {
            let options = louver_lib::Options {
                protect: launch.protect,
                backend: launch.backend.map(Into::into),
                data: launch.data,
                share: launch.share,
                user: launch.user,
                library_user: launch.library_user,
                capabilities: launch.capabilities,
                is_quiet: launch.quiet,
                counts_calls: launch.stats,
            };
            match louver_lib::run(&options, &launch.command[0], &launch.command[1..])? {}
        }
        LibCommand::Scan { paths } => {
            let scan = louver_lib::scan::scan(&paths)?;
            show(
                &scan,
                json,
                good_if(scan.files.is_empty() && scan.errors.is_empty()),
            )
        }
        LibCommand::Manifest {
            library,
            headers,
            includes,
            defines,
            check,
            watch: _,
            command,
        } => {
            let includes = includes.iter().map(|path| format!("-I{path}"));
            let options = includes.chain(defines.iter().map(|name| format!("-D{name}")));
            let headers = louver_lib::draft::Headers {
                files: headers,
                options: options.collect(),
            };
            if check {
                let found = louver_lib::draft::check(library.as_ref(), &headers)?;
                return Ok(show(&found, json, good_if(found.differences.is_empty())));
            }
            let draft = louver_lib::draft::draft(&library, &headers, &command)?;
            show(&Draft { manifest: draft }, json, Verdict::Good)
        }
        LibCommand::Monitor => louver_lib::be_monitor().map(|()| Verdict::Good)?,
        LibCommand::Domain { .. } => louver_lib::domain::attend().map(|()| Verdict::Good)?,
    })
}
