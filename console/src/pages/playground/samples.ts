/** What the editor holds for each language until it is changed. */
export const SAMPLES: Record<string, string | undefined> = {
  python: `import platform

# Every run gets a sandbox of its own.
print(f"Hello from {platform.node()}")

for n in range(1, 6):
    print(n, "*" * n**2)
`,
  javascript: `const os = require("node:os");

console.log(\`Hello from \${os.hostname()}, on Node \${process.version}\`);
`,
  bash: `echo "Hello from $(uname -n)"

for n in 3 2 1; do
  echo "$n"
  sleep 0.3
done
`,
  c: `#include <stdio.h>

int main(void) {
  puts("Hello from C");
}
`,
  cpp: `#include <iostream>

int main() {
  std::cout << "Hello from C++\\n";
}
`,
  csharp: `class Program {
  static void Main() => System.Console.WriteLine("Hello from C#");
}
`,
  go: `package main

import "fmt"

func main() {
  fmt.Println("Hello from Go")
}
`,
  java: `public class Main {
  public static void main(String[] args) {
    System.out.println("Hello from Java");
  }
}
`,
  lua: 'print("Hello from Lua")\n',
  perl: 'print "Hello from Perl\\n";\n',
  php: '<?php\necho "Hello from PHP\\n";\n',
  pytest: "def test_the_answer():\n    assert 6 * 7 == 42\n",
  r: 'cat("Hello from R\\n")\n',
  ruby: 'puts "Hello from Ruby"\n',
  rust: 'fn main() {\n  println!("Hello from Rust");\n}\n',
  sql: "select 'Hello from SQLite';\n",
  typescript: 'const place: string = "TypeScript";\nconsole.log(`Hello from ${place}`);\n',
};
