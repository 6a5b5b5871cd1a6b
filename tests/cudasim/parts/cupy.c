/* CuPy
 * CuPy 13+ links the runtime statically, out of LD_PRELOAD's reach, but keeps
 * its symbol table. Every shared object calls __gmon_start__, if there is one,
 * as it loads: for CuPy's, overwrite the entry of each public cuda* function
 * that this library defines with a jump here. Only memory changes, never a file. */

void __gmon_start__(void) {
    Dl_info lib;
    if (!dladdr(__builtin_return_address(0), &lib) || !strstr(lib.dli_fname, "/cupy"))
        return;
    int fd = open(lib.dli_fname, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    size_t size = lseek(fd, 0, SEEK_END);
    char *file = mmap(0, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (file == MAP_FAILED)
        die("cudasim: reading CuPy");
    Elf64_Ehdr *elf = (void *)file;
    Elf64_Shdr *sections = (void *)(file + elf->e_shoff);
    for (Elf64_Shdr *s = sections; s < sections + elf->e_shnum; s++)
        for (size_t i = 0; s->sh_type == SHT_SYMTAB && i < s->sh_size / sizeof(Elf64_Sym); i++) {
            Elf64_Sym *symbol = (Elf64_Sym *)(file + s->sh_offset) + i;
            char *name = file + sections[s->sh_link].sh_offset + symbol->st_name;

            struct __attribute__((packed)) {
                uint16_t mov_rax;
                void *target;
                uint16_t jmp_rax;
            } jump = {0xB848, 0, 0xE0FF};

            if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_size < sizeof jump ||
                strncmp(name + strspn(name, "_"), "cuda", 4) || !(jump.target = own(name)))
                continue;
            char *code = (char *)lib.dli_fbase + symbol->st_value,
                 *page = (char *)((uintptr_t)code & ~4095);
            if (mprotect(page, code + sizeof jump - page, PROT_READ | PROT_WRITE))
                die("cudasim: redirecting CuPy");
            memcpy(code, &jump, sizeof jump);
            if (mprotect(page, code + sizeof jump - page, PROT_READ | PROT_EXEC))
                die("cudasim: redirecting CuPy");
        }
    munmap(file, size), close(fd);
}
