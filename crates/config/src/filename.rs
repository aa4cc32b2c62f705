//! The parts of a path, for `$F()`, `$BASENAME()` and `$DIRNAME()`.

pub(crate) fn are_options(letters: &str) -> bool {
    letters.chars().all(|letter| "abdfnpquwx".contains(letter.to_ascii_lowercase()))
}

/// The parts that `options` name: `p` the directory, each `d` one level of it, `n` the name, `x` the extension.
///
/// `b` drops a trailing slash or a leading dot, `u` and `w` choose the slash, `q` quotes and `qa` single-quotes.
/// `f` asks for a full path, which has a meaning only in a submit file.
pub(crate) fn select(path: &str, options: &str) -> String {
    let options = options.to_ascii_lowercase();
    let has = |letter| options.contains(letter);
    let path = match options.chars().rfind(|letter| matches!(letter, 'u' | 'w')) {
        Some('u') => unquoted(path).replace('\\', "/"),
        Some(_) => unquoted(path).replace('/', "\\"),
        None => unquoted(path).to_owned(),
    };
    let name = start_of_name(&path);
    let extension = path[name..].rfind('.').filter(|&dot| dot > 0).map_or(path.len(), |dot| name + dot);

    let with_directory = (has('p') || has('d')) && (name > 0 || !(has('n') || has('x')));
    let start = match (with_directory, has('n'), has('x')) {
        (true, ..) if has('d') => {
            let levels = options.matches('d').count();
            path.rmatch_indices(['/', '\\']).nth(levels).map_or(0, |(slash, _)| slash + 1).min(name)
        }
        (true, ..) | (false, false, false) => 0,
        (false, true, _) => name,
        (false, false, true) => path.len().min(extension + usize::from(has('b'))),
    };
    let end = match (with_directory, has('n'), has('x')) {
        (_, _, true) | (false, false, false) => path.len(),
        (_, true, false) => extension,
        (true, false, false) => name.saturating_sub(usize::from(has('b'))).max(start),
    };

    let quote = match (has('q'), has('a')) {
        (false, _) => "",
        (true, false) => "\"",
        (true, true) => "'",
    };
    [quote, &path[start..end], quote].concat()
}

/// The file's name, less `suffix` if it ends in that, in any case.
pub(crate) fn without_suffix(path: &str, suffix: &str) -> String {
    let mut name = select(path, "nx");
    if name.to_ascii_lowercase().ends_with(&suffix.to_ascii_lowercase()) {
        name.truncate(name.len() - suffix.len());
    }
    name
}

fn start_of_name(path: &str) -> usize {
    path.rfind('/').map_or(0, |slash| slash + 1)
}

fn unquoted(path: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| path.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(path)
}
