# Writes OUTPUT, a C++ file that holds the text of each of NAMES, which are paths under ROOT.

set(entries "")
foreach(name IN LISTS NAMES)
  file(READ ${ROOT}/${name} text)
  string(APPEND entries "      {\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()

file(WRITE ${OUTPUT} "#include \"cuda/runtime/sources.h\"

std::vector<warploom::cuda::SourceFile> warploom::cuda::embedded_sources() {
  return {
${entries}  };
}
")
