"""Row programs as machine code, through LLVM."""
