import e2b


def test_the_git_helpers():
    """On the built-in template, which has this host's git."""
    box = e2b.Sandbox.create("host")
    git, first, second = box.git, "/home/user/first", "/home/user/second"
    git.configure_user("Ann", "ann@example.test")
    git.set_config("init.defaultBranch", "main")
    assert git.get_config("user.name") == "Ann"
    git.dangerously_authenticate("ann", "password", host="example.test")
    assert "ann:password@example.test" in box.files.read(".git-credentials")

    def commit(text):
        box.files.write("first/note", text)
        git.add(first)
        git.commit(first, text)
        git.push(first, remote="origin", branch="main")

    git.init("/home/user/origin", bare=True)
    git.init(first)
    git.remote_add(first, "origin", "/home/user/origin")
    commit("one")
    git.clone(git.remote_get(first, "origin"), second)
    commit("two")
    git.pull(second)

    git.create_branch(second, "topic")
    box.files.write("second/note", "changed")
    git.add(second)
    git.reset(second)
    assert git.status(second).has_changes
    git.restore(second, ["note"])
    git.checkout_branch(second, "main")
    git.delete_branch(second, "topic")
    assert git.branches(second).branches == ["main"] and box.files.read("second/note") == "two"
